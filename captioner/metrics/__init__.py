"""Scores of text against text: coco-caption's, CHAIR and diversity."""
