"""The parts of `peers.py`: the ten problems, each tool's form of them, and the measuring."""
