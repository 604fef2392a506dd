"""What is done with trained models: scoring, studies, explanation, adaptation and export."""
