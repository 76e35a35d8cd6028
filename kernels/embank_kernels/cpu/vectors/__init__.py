"""The vector layer: Python expressions that emit LLVM IR. It knows nothing of rows or formats."""
