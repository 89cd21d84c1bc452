"""ONNX only: loading and saving, sites, barriers, windows and stages."""
