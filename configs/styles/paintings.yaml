# The teacher alone.
paintings: {renderer: teacher, renderings: 4, vary_references: 0.7}
