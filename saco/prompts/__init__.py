"""Prompts: file readers, screening of prompt sets, dual and background prompts, and the LLM client."""
