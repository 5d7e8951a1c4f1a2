"""The cost model: a layout's step time and memory, from a profile or a known GPU. See docs/architecture.md."""
