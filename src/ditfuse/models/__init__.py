"""The patcher and one recipe for each diffusers family. No Triton here."""
