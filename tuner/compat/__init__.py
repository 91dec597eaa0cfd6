"""Ray's alternative spellings, and `import ray` itself. Only the exports of `tuner` import this package."""
