"""Rule-based grading, with a judge as a verified fallback and review for the rest."""
