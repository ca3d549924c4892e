"""Code that two or more features need. Features never import each other, so what they share lives here."""
