"""From a recorded graph to a program of fused kernels. `pipeline` lists the steps. Internal."""
