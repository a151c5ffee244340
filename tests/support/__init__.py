"""What several test files share: checks, cases, fuzzers and the GPU's shim. Start with `checks`."""
