# IDGAN without the copy mechanism.
base: idgan
generator: {copying: false}
