"""One folder per op: reference, plan, cpu, gpu and one autograd Function."""
