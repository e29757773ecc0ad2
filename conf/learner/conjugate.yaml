_target_: avu.learners.conjugate.Conjugate
