"""From a raw log to training, validation and holdout examples, with side tables joined."""
