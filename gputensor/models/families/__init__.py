"""The families beside Llama and GPT-2. Importing one registers it."""
