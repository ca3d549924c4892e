"""The phases that a rank goes through.

Each name completes a sentence such as "rank 3 failed while ...". Failure reports store these words, so they must not
change.
"""

STARTING = 'starting'
PREPARING = 'preparing data'
LOADING = 'loading the model'
FIRST_STEP = 'in its first step'  # separate from TRAINING, because the first step also starts workers and compiles
TRAINING = 'training'
EVALUATING = 'evaluating'
SAVING = 'saving'
IN_A_CALLBACK = 'in a callback'
FINISHING = 'finishing'

START_UP = (STARTING, PREPARING, LOADING)
# In these phases a rank reports every micro-batch, so the watchdog need not count I/O or memory growth as progress.
STEADY = (TRAINING, EVALUATING)
