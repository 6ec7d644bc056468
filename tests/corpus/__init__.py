"""Small modules in the styles of research code, written for this project, and their trial against eager."""
