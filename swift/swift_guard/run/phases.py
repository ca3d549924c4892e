"""The phases of a rank's life. A failure report stores these words, so they must not change."""

STARTING = 'starting'
PREPARING = 'preparing data'
LOADING = 'loading the model'
FIRST_STEP = 'in its first step'
TRAINING = 'training'
EVALUATING = 'evaluating'
SAVING = 'saving'
IN_A_CALLBACK = 'in a callback'
FINISHING = 'finishing'

START_UP = (STARTING, PREPARING, LOADING)
STEADY = (TRAINING, EVALUATING)  # each micro-batch is a beat, so nothing else need count as progress
