"""Running workloads in processes of their own, and reporting on them."""
