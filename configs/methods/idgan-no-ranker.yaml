# IDGAN without the discriminative ranker, and so without the selector that is trained on its scores.
base: idgan
reward: {ranker: 0}
selector: false
