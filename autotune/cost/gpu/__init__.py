"""The costs on a known GPU, which need no profile. See docs/prediction.md."""
