"""`glm` and `cox`. `fit.py` orders their queries, and `step_rows.py` says what a row adds."""
