# Also the third derivatives, and a trace of the fourth.
rung: cubic
