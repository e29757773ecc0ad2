_target_: avu.models.families.Ordinal
