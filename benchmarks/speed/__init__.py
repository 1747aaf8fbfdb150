"""Tokens per second and memory of DECA beside BAdam, LoRA and ZeRO AdamW. See docs/performance.md."""
