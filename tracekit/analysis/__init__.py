"""Run -> DataFrame. Nothing here draws, or asks which format the data came from."""
