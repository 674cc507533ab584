"""A throwaway machine with a simulated NVIDIA driver. See docs/lab.md."""
