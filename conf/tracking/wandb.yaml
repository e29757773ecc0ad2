mode: offline # or online, or disabled
project: avu
entity: null
group: null
