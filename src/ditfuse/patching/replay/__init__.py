"""`patch(graphs=True)`: steps that repeat are captured as CUDA graphs, and replayed."""
