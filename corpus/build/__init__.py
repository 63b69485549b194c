"""Building a corpus from captions and features."""
