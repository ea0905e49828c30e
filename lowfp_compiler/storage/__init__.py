"""lowfp's own files: IR text, saved models, and the upgrade of those that older versions wrote."""
