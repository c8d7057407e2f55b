"""Qwen3-VL, dense and with experts, and Qwen2.5-VL."""
