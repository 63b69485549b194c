# IDGAN without the generative ranker.
base: idgan
selector: false
