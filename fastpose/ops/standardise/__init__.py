"""Batch normalisation without parameters, for the wide maps between the thesis CNN's stages."""
