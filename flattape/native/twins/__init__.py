"""Builds, audits and keeps twins, and the entry points through which Python calls them.

Start with `twin`. `build` runs the stages of a compilation, and is imported only if one is needed.
"""
