defaults: [table, _self_]
name: doctor_visits
