_target_: avu.models.families.Gamma
