_target_: avu.learners.variational.Conjugate
