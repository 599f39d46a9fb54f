"""Bridges to other tools: JupyterLab, MLflow, HTA and Perfetto."""
