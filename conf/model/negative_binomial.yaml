_target_: avu.models.families.NegativeBinomial
