from flattape.debug.explaining import explain
from flattape.debug.explanation import Explanation

__all__ = ["Explanation", "explain"]
