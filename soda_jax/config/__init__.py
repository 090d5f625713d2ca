"""The `Recipe`, automatic sizing, the class registry and the gin loader."""
