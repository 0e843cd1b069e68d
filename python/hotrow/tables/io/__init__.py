"""Whole tables in and out of any storage: saved copies, arrays, safetensors files and quantized copies."""
