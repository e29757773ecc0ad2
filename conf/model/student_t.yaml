_target_: avu.models.families.StudentT
degrees: 4.0
