"""The tasks whose models output one vector per image (classification, multi_label, regression), and their base."""
