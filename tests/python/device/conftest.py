import os

# Ranks share a GPU if there are too few.
os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
