# IDGAN without the LSTM classifier.
base: idgan
reward: {classifier: 0}
