"""Llama 4 Scout and Maverick, with their vision tower or without."""
