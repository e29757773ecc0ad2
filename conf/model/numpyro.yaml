# Your own model. It needs tasks=prior_predictive, which experiment=numpyro sets.
_target_: avu.from_numpyro
fn: ??? # file.py:function
observed: [] # its likelihood sites; by default the one named like data.target
temperature: 1.0
