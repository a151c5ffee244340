from flattape.debug.checking import check_grad
from flattape.debug.explaining import explain

__all__ = ["check_grad", "explain"]
