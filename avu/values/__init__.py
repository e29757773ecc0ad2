"""Value types. Everything else imports these, and they import nothing else."""
