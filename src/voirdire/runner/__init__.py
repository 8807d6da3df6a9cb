"""How a study is declared, registered and run."""
