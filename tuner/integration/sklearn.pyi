# SearchCV creates a Tuner, so it is implemented above this layer. At run time this module is an alias.
from tuner.search_cv import SearchCV as SearchCV
